"""Reads what the file loggers wrote."""

import csv


def csv_column(path, key):
    with path.open() as file:
        return [float(row[key]) for row in csv.DictReader(file) if row[key]]


def tensorboard_values(folder, key):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [event.value for event in EventAccumulator(str(folder)).Reload().Scalars(key)]
