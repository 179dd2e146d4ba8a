"""What only training needs: the losses, the optimiser, weight averaging and early stopping."""
