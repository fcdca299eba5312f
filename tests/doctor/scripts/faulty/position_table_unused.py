"""position-table: the table of angles is built, and never applied."""

import kit


class Model(kit.RotaryGPT):
    def rotate(self, x):
        return x


kit.train(Model())
