"""Assignments, as functions that a program's source can call. Only traced arrays take them."""

import oprt


def assign(x, y, index):
    def assigned(x, y):
        x = x.copy()
        x[index] = y
        return x

    return oprt.jit(assigned)(x, y)


def add_through_view(x, y, index):
    def added(x, y):
        x = x.copy()
        view = x[index]
        view += y
        return x

    return oprt.jit(added)(x, y)
