"""The integer study: what do vectors learned from sequences know about numbers?"""
