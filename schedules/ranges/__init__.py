"""Results that fit their type, whatever happens on the way.

`checks` marks the row values that may have left their type's range. A row in which one has is done
again as the problem that `redo` gives, in the numbers of `wide`. docs/architecture.md has more.
"""
