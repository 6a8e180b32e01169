"""What the ptrace helper runs. Standard library and relative imports only, so that it stays small."""
