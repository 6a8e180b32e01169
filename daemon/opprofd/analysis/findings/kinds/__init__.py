"""The kinds of finding, a file for each. `verdict.py` lists them."""
