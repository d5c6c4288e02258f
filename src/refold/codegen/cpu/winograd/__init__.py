"""3x3 convolution and its gradients by Winograd's method, in a quarter of the multiplications.

Each 4x4 tile of features comes from a 6x6 tile of images. Transformed, the tiles and the filters
meet in 36 independent matrix products, which the usual register tile computes. Where that would
lose accuracy, the results are computed again as direct sums.

A volume is tiled plane by plane. The planes that a filter spans are its *layers*, and their
channels are summed as if they were all the channels of one picture.
"""
