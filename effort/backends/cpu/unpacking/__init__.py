"""Other programs' quantized weights, decoded to fp16.

Their own libraries give the same values, in several times as long as the rest of a conversion.
"""
