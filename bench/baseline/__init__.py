"""Today's step beside a released one."""
