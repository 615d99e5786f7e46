"""Hansen, Nandwana and Shokouhi (JASA 2017), on speaker verification from screams."""
