"""What the commands do, as functions. `secure_fl` exports them; docs/api.md describes them.

Each imports what it needs when it is called, so that none pays for another's libraries.
"""
