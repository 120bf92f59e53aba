"""What live traffic says of each model: `readout` counts it, `statistics` judges it, `report` shows it."""
