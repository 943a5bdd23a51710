"""`secure-fl compare`: our training beside published methods, which see models in the clear.

No baseline was checked against its paper's full text, and defaults come from the code that each
module names. Every rule drops models that are not finite. Error rates leave out `nan` faults,
after which a site sends its last good model.
"""
