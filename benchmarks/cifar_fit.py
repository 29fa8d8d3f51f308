"""Train the network of experiment=cifar10_dense with plain `model.fit`, as a reference for its scores.

usage: python benchmarks/cifar_fit.py CIFAR.npz SEEDS [--reshuffle]

Keras 3.16's `fit` iterates over arrays in one fixed order, regardless of the epoch and the seed. --reshuffle samples a
new order for each epoch, as densesweep does.
"""

import sys

import keras
import numpy as np


def main():
    arrays = np.load(sys.argv[1])
    (x_train, y_train), (x_test, y_test) = (
        (arrays[f"x_{split}"].reshape(-1, 3072) / np.float32(255), arrays[f"y_{split}"]) for split in ("train", "test")
    )
    for seed in range(int(sys.argv[2])):
        keras.utils.set_random_seed(seed)
        model = keras.Sequential(
            [keras.Input((3072,)), keras.layers.Dense(512, "relu"), keras.layers.Dense(10, "softmax")]
        )
        model.compile(
            keras.optimizers.SGD(0.01, 0.9),
            "sparse_categorical_crossentropy",
            metrics=["accuracy"],
            steps_per_execution=32,
        )
        if "--reshuffle" in sys.argv:
            for _ in range(8):
                row_order = np.random.permutation(len(y_train))
                model.fit(x_train[row_order], y_train[row_order], batch_size=32, shuffle=False, verbose=0)
        else:
            model.fit(x_train, y_train, batch_size=32, epochs=8, verbose=0)
        train_accuracy = model.evaluate(x_train, y_train, batch_size=2048, verbose=0)[1]
        test_accuracy = model.evaluate(x_test, y_test, batch_size=2048, verbose=0)[1]
        print(f"seed {seed}: training {train_accuracy:.2%}, test {test_accuracy:.2%}", flush=True)


if __name__ == "__main__":
    main()
