"""Plans that serve any size up to a bound.

A front end builds its graph for the true sizes of each call. Graphs that differ only in sizes and
constants have one *form*. For those, one graph is *padded*: each axis that varies has its *bound*
for a size, and takes its true size, its *extent*, as an input.

outlines   Takes a graph apart into its form, its sizes and its constants.
analysis   Finds which sizes must be equal, or products of each other, in every graph of the form.
bounds     Chooses which sizes vary, and their bounds.
padding    Says whether a call fits those bounds, and what to pass for it.
padder     Builds the padded graph, by the `rules` of each primitive.
families   Keeps the paddings of each form, and makes another when none fits.
"""
