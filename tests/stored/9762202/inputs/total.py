from dataclasses import dataclass

from hybrid.pipelines import Pipeline


@dataclass
class Config:
    count: int = 4


class Add:
    def setup(self, context):
        self.total = 0

    def __call__(self, numbers):
        self.total += sum(numbers)
        return [self.total] * len(numbers)

    def save(self):
        return str(self.total).encode()

    def restore(self, state):
        self.total = int(state)


def total(config: Config):
    return Pipeline("total").stage(Add(), batch=1), range(1, config.count + 1)
