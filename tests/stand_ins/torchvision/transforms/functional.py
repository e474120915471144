def to_tensor(image):
    raise NotImplementedError("the tests use no vision dataset of Mosaic")
