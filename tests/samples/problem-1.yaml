---
M: 40
N: 24
K: 8
alpha: 2.0
beta: 0.5
numWGs: 0
version: rocroller/1
...
