"""Finding a recipe's hyperparameters. Optuna samples, prunes and stores the runs."""
