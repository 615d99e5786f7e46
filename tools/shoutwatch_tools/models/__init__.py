"""What a trained thing is: GMMs, front ends and the speaker network."""
