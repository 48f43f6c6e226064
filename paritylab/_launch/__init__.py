"""Starting and stopping processes: workers from the fork server, and users' commands in a sandbox."""
