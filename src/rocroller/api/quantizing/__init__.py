"""What makes a Scaled, and reads the arrays that it is stored in."""
