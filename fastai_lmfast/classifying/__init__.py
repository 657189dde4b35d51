"""Using classifiers. Opening an encoder's export and predicting with it imports no fastai."""
