# Your NumPy arrays, in an .npz file at data.path: x and y, or x_train, y_train, x_test and y_test.
name: npz
