"""The DataModule, the LightningModule and their callbacks: the only code that knows Lightning."""
