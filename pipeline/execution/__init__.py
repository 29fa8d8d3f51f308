"""Running jobs: workers, their supervisor and watchdog, device placement, and launchers."""
