"""attention: the mask leaves each position nothing to see but itself."""

import kit


class Model(kit.GPT):
    def allowed(self, real, positions):
        return super().allowed(real, positions).triu()


kit.train(Model())
