"""Runs a command on a private view of the files: it reads the user's, and all that it writes goes elsewhere.

A supervisor process traces the command and everything that it starts. A seccomp filter stops them at each system call
that names a file, and the supervisor points the call at the private copy, if there is one. This needs no privilege and
no mount namespace, and covers Python, native code and shell scripts alike.

This package imports only the standard library, and by relative imports, so that the supervisor starts without torch.
"""
