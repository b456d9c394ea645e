"""From a data file to records, for the trainer and the service's previews alike. It needs no torch or tokenizer."""
