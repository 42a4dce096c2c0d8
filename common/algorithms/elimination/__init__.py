"""The protocol of Distributed Thompson Sampling (Dong, Li, Ren and Song), and the ways in which it judges arms."""
