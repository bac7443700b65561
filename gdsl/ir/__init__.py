"""The intermediate representation: whole-array values, their ops, a printer and an evaluator."""
