"""Reading and writing what users have: arrays, pictures, sounds and labels."""
