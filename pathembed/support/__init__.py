"""What every other package needs: safe files, child processes, progress, reports and arrays."""
