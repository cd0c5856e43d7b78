"""All that uses a saved model: loading, predicting, evaluating, averaging and exporting."""
