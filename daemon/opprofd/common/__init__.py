"""What every package needs: errors, units, text, addresses and the settings."""
