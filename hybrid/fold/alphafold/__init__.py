"""AlphaFold2 (Jumper et al. 2021) and AlphaFold-Multimer (Evans et al. 2021), from `alphafold-colabfold`."""
