"""What a frame, a symbol or an operator is: whose code, which phase of a step, which wait.

`frameworks/` holds all that is known of each library, in the terms of `rules.py` and `labels.py`. `matching.py`
applies it to one name, and the other modules judge whole stacks from that.
"""
