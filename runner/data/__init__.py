"""From files to padded batches. Importing it does not import torch."""
