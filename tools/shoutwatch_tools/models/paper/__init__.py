"""The detector of Pohjalainen, Alku and Kinnunen, "Shout detection in noise" (ICASSP 2011)."""
