import lightning
import torch
import torchmetrics
from torch.utils.data import DataLoader, TensorDataset


class Data(lightning.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.rows = TensorDataset(torch.randn(64, 6), torch.randint(3, (64,)))

    def train_dataloader(self):
        return DataLoader(self.rows, 8)

    val_dataloader = train_dataloader


class Classifier(lightning.LightningModule):
    def __init__(self, rate):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.accuracy = torch.nn.Linear(6, 3), torchmetrics.Accuracy("multiclass", num_classes=3)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.accuracy(self.net(batch[0]), batch[1])
        self.log_dict({"accuracy": self.accuracy, "loss": self.training_step(batch)}, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.hparams.rate)


torch.manual_seed(0)
model, data = Classifier(0.1), Data()
options = {"precision": "bf16-mixed", "accelerator": "cpu", "logger": False, "enable_checkpointing": False}


def train():
    lightning.Trainer(max_epochs=1, devices=2, strategy="ddp", **options).fit(model, data)


def evaluate():
    return lightning.Trainer(**options).validate(model, data)[0]["loss"]
