"""What runs inside every Python of a rank, without the program asking: stacks, step counts and warm restarts.

A cold start imports only modules that are built into the interpreter. Any other would hide a file of the same name
beside the user's script.
"""
