"""GluonTS's estimators train on made-up series, are saved and loaded, and predict."""

import tempfile
from pathlib import Path

import common
import numpy as np
from gluonts.dataset.common import ListDataset
from gluonts.model.predictor import Predictor
from gluonts.mx import DeepAREstimator, Trainer, TransformerEstimator
from gluonts.mx.trainer.callback import Callback, TrainingHistory


class EqualWeights(Callback):
    def on_network_initializing_end(self, training_network):
        common.fill(training_network)


def forecast(estimator, **settings):
    hours = np.arange(900)
    waves = [5 + n + np.sin(hours * np.pi / 12 + n) + np.random.rand(900) for n in range(4)]
    data = ListDataset([{"start": "2020-01-01", "target": wave} for wave in waves], freq="h")
    history = TrainingHistory()
    trainer = Trainer(epochs=3, num_batches_per_epoch=3, callbacks=[EqualWeights(), history])
    sizes = {"prediction_length": 4, "context_length": 8, "batch_size": 8}
    predictor = estimator(freq="h", trainer=trainer, dropout_rate=0, **sizes, **settings).train(
        data
    )
    with tempfile.TemporaryDirectory() as folder:
        predictor.serialize(Path(folder))
        forecasts = list(Predictor.deserialize(Path(folder)).predict(data, num_samples=400))
    samples = np.array([each.samples for each in forecasts])
    return {
        "losses": history.loss_history,
        "shape": samples.shape,
        "drawn": np.median(samples, axis=1).mean(axis=1),
    }


def deepar():
    return forecast(DeepAREstimator, num_cells=16)


def transformer():
    return forecast(TransformerEstimator, model_dim=16, num_heads=2)


if __name__ == "__main__":
    common.main(deepar, transformer)
