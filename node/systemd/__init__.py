"""Living under systemd: notifications, the watchdog, the users and the installer."""
