# 70,000 images of clothing, 28 x 28 pixels (Xiao, Rasul, Vollgraf).
name: fashion_mnist
scale: pixels
