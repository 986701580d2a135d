"""What a model is made of, and how a pack stores it. Internal to ktpack."""
