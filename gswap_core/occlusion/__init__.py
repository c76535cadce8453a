"""Detection of occluders in front of the face, such as hands, hair, microphones and props."""
