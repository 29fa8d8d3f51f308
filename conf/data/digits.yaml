# 1,797 handwritten digits of 8 x 8 pixels (Alpaydin, Kaynak). Needs no download.
name: digits
scale: pixels
