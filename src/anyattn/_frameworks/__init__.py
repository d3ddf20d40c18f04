"""One adapter for each framework. It owns borrowing, allocation and autograd there."""
