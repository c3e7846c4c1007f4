"""What Linux and macOS share. `windows/` has the same names, and only `system/` imports either."""
