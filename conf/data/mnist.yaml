# 70,000 handwritten digits of 28 x 28 pixels (LeCun, Cortes, Burges).
name: mnist
scale: pixels
