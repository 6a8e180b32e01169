"""What the kinds of finding share: figures on a process, its hot spots, its step times and its stalls."""
