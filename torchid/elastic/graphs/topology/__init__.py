"""Finding the shape of the data: which ends, loops and pieces a principal graph should have.

All of it runs on the host, on a few thousand weighted cells. `neighbors` joins the cells, `pieces` parts
them, `ends` reads a tree from each piece, and `gaps` closes its loops. `vote` repeats that on subsamples and
keeps what most of them find, and `layout` puts evenly spaced nodes on the result.
"""
