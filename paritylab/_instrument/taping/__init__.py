"""The actions of a job that writes a tape or follows one."""
