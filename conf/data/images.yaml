# Your images, at data.path: one directory per class, optionally under train/ and test/.
name: images
image_size: auto # the longer side in pixels; auto is the most common size, up to 64
