"""What every service needs: settings, the bus, logs and system calls."""
