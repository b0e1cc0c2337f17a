"""Taking a sandbox, or the checkpoint that its forks start from, to another node.

Either travels as a *parcel*: files that one keeper offers, and another reads over the bus.

A move:  `departure` makes the sandbox stand still and offers it to the node that placement names. There `arrival`
         builds a copy, which runs nothing. Up to here any failure only lets the original go on. Then the first keeper
         kills the original and writes `Moved`. The copy starts if lifecycle's record names its node, and else goes.
A fork:  a keeper that lacks the checkpoint asks the parent's for a parcel, once for all the children that it gets.
"""
